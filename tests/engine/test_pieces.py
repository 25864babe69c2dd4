from types import SimpleNamespace

import pytest

from fleet.engine import outputs


@pytest.mark.parametrize(("streams", "sizes"), [(1, [1] * 9), (25, [1, 4, 4])])
def test_a_busy_replica_sends_the_same_tokens_in_fewer_pieces(monkeypatch, streams, sizes):
    sent, tokens = [], []
    monkeypatch.setattr(outputs, "time", SimpleNamespace(monotonic=lambda: len(tokens) / 16))
    pieces = outputs.PieceReporter(sent.append, 0, SimpleNamespace(count=streams))
    for token in range(9):
        tokens.append(token)
        logprobs = [{one: SimpleNamespace(logprob=-1.0)} for one in tokens]
        completion = SimpleNamespace(token_ids=tokens, logprobs=logprobs)
        metrics = SimpleNamespace(is_corrupted=False)
        assert pieces.take(
            SimpleNamespace(outputs=[completion], finished=False, metrics=metrics), 0
        )
    assert [piece.tokens for piece in sent] == sizes
    assert [token for piece in sent for token in piece.unpack().token_ids] == tokens
