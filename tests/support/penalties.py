import torch

from fleet import Sampling

BIASES = {9: 30, 10: 30}


def assert_penalized_across_a_publish(fleet, model, length):
    """Of a fleet that serves this model. Two tokens compete, and only their counts part them."""
    options = {"presence_penalty": 2, "frequency_penalty": 2, "logit_bias": BIASES}
    pending = fleet.submit([[5, 6]], Sampling(max_tokens=length, ignore_eos=True, **options))
    fleet.generate([[7]], Sampling(max_tokens=3, ignore_eos=True))  # by now the other has begun
    fleet.publish(model)
    (rollout,) = pending.result().rollouts
    assert (rollout.error, len(set(rollout.weight_versions))) == (None, 2)
    tokens = torch.tensor(rollout.token_ids)
    rows = model(torch.tensor([[5, 6, *tokens]])).logits[0, 1:-1].detach().float()
    rows[:, [*BIASES]] += 30
    for place, row in enumerate(rows):
        counts = tokens[:place].bincount(minlength=len(row))
        row -= 2 * counts + 2 * (counts > 0)
    expected = rows.log_softmax(-1)[range(length), tokens]
    assert (expected - torch.tensor(rollout.logprobs)).abs().max() < 1
