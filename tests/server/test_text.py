from hypothesis import given
from hypothesis import strategies as st

from fleet.server.text import Detokenizer, Sent


def decode(ids):
    return bytes(ids).decode(errors="replace")


@given(st.text("aé€ \n#", max_size=20), st.booleans())
def test_what_is_sent_and_the_rest_make_the_whole_text(text, stripped):
    ids = [*(text + "##").encode()]
    ids = ids[: bytes(ids).index(b"##") + 2]
    whole = decode(ids[:-2]).strip() if stripped else decode(ids[:-2])
    detokenizer, sent = Detokenizer(decode, [*b"Hi"], ["##"]), Sent(stripped=stripped)
    pieces = "".join(sent.add(detokenizer.add([token])) for token in ids[:-1])
    assert pieces + sent.rest(whole) == whole and len(sent.rest(whole)) <= 1
