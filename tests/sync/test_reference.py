import pytest
import torch

from fleet import PublishRejected
from fleet.sync.reference import ask, of_weights
from tests.support.models import distance, logprobs_of, tiny_model

SEQUENCES = [[5, 6, 7, 8], [9, 10]]


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["plain", "compiled"])
def test_a_module_is_its_own_reference_without_its_dropout(wrap):
    model = tiny_model(attention_dropout=0.9)
    expected = [logprobs_of(model, sequence) for sequence in SEQUENCES]
    model.train().lm_head.eval()
    scores = ask(of_weights(wrap(model)), SEQUENCES)
    assert max(map(distance, scores, expected)) < 0.01
    assert (model.model.training, model.lm_head.training) == (True, False)


def test_jitter_moves_a_modules_scores_a_little_and_leaves_no_trace():
    reference, state = of_weights(tiny_model()), torch.get_rng_state()
    scores, jittered = ask(reference, SEQUENCES), ask(reference, SEQUENCES, jittered=True)
    assert 0 < distance(scores[0], jittered[0]) < 0.05
    assert ask(reference, SEQUENCES) == scores
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (None, "could not score the canary: TypeError"),
        ([[0.0] * 4, [0.0] * 2], "every token after the first"),
        ([[0.0] * 3, [float("nan")]], "not finite"),
    ],
)
def test_a_reference_that_gives_something_else_rejects_the_publish(scores, message):
    with pytest.raises(PublishRejected, match=message):
        ask(lambda _: scores, SEQUENCES)
