"""A reward that asks a judge, which is the frozen pool `judge` of configs/judge.yaml."""

import math

from fleet import Sampling

QUESTION = 'Is "{}" an animal?'
ONE_TOKEN = Sampling(max_tokens=1, top_logprobs=20)


def is_animal(completion, fleet):
    """The judge's probability of Yes against No, which says more than the one word it samples."""
    chat = [
        {"role": "system", "content": "Answer Yes or No."},
        {"role": "user", "content": QUESTION.format(completion.strip())},
    ]
    (verdict,) = fleet.generate([chat], ONE_TOKEN, pool="judge").rollouts
    if verdict.error:
        raise RuntimeError(f"the judge failed with {verdict.error}: {verdict.error_detail}")
    decode, likeliest = fleet.tokenizer_of("judge").decode, verdict.top_logprobs[0].items()
    yes, no = (
        sum(math.exp(logprob) for token, logprob in likeliest if decode([token]).strip() == word)
        for word in ("Yes", "No")
    )
    if not yes + no:
        raise RuntimeError(f"the judge answered {verdict.text!r}, and neither Yes nor No")
    return yes / (yes + no)
