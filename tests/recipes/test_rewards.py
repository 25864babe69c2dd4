import time
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.recipes import rewards

FORMS = [
    "{}",
    "<answer>{}</answer>",
    "<answer>\n${}$\n</answer> That took 2 steps.",
    r"<answer>So it is \boxed{{{}}}.</answer>",
    "<answer>The answer is {}.</answer>",
    "<answer>{}",
    "6 * 3\n#### {}",
    "#### {}\nThat took 2 steps.",
    "#### {} I checked it 2 times.",
    "#### {}. That is 2 more than before.",
    "#### {}. I am 100% sure",
    "#### {} and that is 2 more",
    "<answer>{} cm^2</answer>",
    "<answer>5 eggs + 4 eggs = {} eggs</answer>",
    "#### {} apples (2 each)",
    "####\n**{}**",
    r"\boxed{{{}}}, which took 2 steps",
    r"First $\boxed{{5}}$. No, that is wrong: $\boxed{{{}}}$",
    "\\boxed{{{}}}\n\n#### 2. Check\nIt took 3 steps.",
    "#### Step 1\nAdd 5.\n#### Step 2\nWe get {}.",
    "The final answer is: 5. I hope so.\n#### {}",
    "She has {} clips.",
    "4 + 5 = {}",
    "<answer>16 - 3 - 4 = 9 eggs, so 9 * 2 = {} dollars</answer>",
    "<answer>3 boxes hold {} eggs</answer>",
    "#### Step 2: multiply by 2.\nThe answer is {}.",
    "\\boxed{{{}}}\n\n#### Done!",
    "#### {}. It took 4 steps\nBye",
    "#### Final answer: {}\nIt took 4 steps",
    "#### {} ####",
    "A: {}",
    "It's {}.",
    "= {}",
]
THOUGHTS = [
    "<think>that makes {0} in all, \\boxed{{{0}}}</think>",
    "so <answer>{0}</answer>\n</think>\n",
    "[THINK]#### {0}\n[/THINK]",
    "<|channel|>analysis<|message|>\\boxed{{{0}}}assistant<|channel|>final<|message|>",
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("thought", ["", *THOUGHTS])
def test_math_grades_the_final_answer_in_each_form_and_never_the_thinking(thought, form):
    assert rewards.math(thought.format(99) + form.format(18), "18") == 1
    assert rewards.math(thought.format(18) + form.format(99), "18") == 0


@pytest.mark.parametrize("reward", [rewards.math, rewards.exact, rewards.last_number])
def test_no_reward_pays_for_thinking(reward):
    assert reward("<think>99</think>\n18", "18") == 1
    assert reward("<answer>18</answer><think>or 99</think>", "18") == 1
    for reply in ("<think>18", r"<think>\boxed{18}", "<think>18</think>", "18</think>", ""):
        assert reward(reply, "18") == 0


@settings(max_examples=40)
@given(st.integers(-(10**9), 10**9).filter(bool), st.integers(-60, 60), st.data())
def test_math_is_right_at_every_magnitude(digits, exponent, data):
    def spelled(number):
        mantissa, power = f"{number:e}".split("e")
        spellings = [f"{number:f}", f"{number:,f}", f"{number:e}", f"{number:E}"]
        spellings += [rf"{mantissa} \times 10^{{{int(power)}}}", f"{mantissa}*10^{int(power)}"]
        spellings.append(r"\frac{%d}{%d}" % number.as_integer_ratio())  # noqa: UP031
        return data.draw(st.sampled_from(spellings))

    value = Decimal(digits).scaleb(exponent)
    answer, form = spelled(value), data.draw(st.sampled_from(FORMS[:2] + FORMS[6:10]))
    assert rewards.math(form.format(spelled(value)), answer) == 1
    for wrong in (Decimal(0), -value, value * 10, value * Decimal("1.001")):
        assert rewards.math(form.format(spelled(wrong)), answer) == 0


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("2e-8", ["0.00000002", "2 \xd7 10⁻⁸", "2 x 10^(-8)"], ["0.0", "2", "2.1e-8", "2e - 8"]),
        ("4.5e6", ["4500000", r"4\,500\,000", "4 500 000", "4.5 million"], ["4.5", "4500001"]),
        ("3e-5", ["0.00003", "3E-05", r"3\mathrm{e}-5"], ["0.0000301", "3"]),
        ("0", ["0.0", "-0", "0e0"], ["1e-7", "1e-30", "10^{-40}"]),
        ("1", ["1.0", "+1", "x = 1"], ["1.0000001", "1 or 2", "1 1/2"]),
        ("0.30000000000000004", ["0.3", "3/10"], ["0.3000001"]),
        ("1/3", ["0.333333", "0.3333333333333333"], ["0.33", "0.3333339"]),
        ("3.141593", ["3.14159265", r"\pi", "pi"], ["3.14"]),
        (r"\frac{1}{3000000}", ["3.33333e-7"], ["0", "3e-7"]),
        ("12345678901234567890", ["1.234567890123456789e19"], ["12345678901234567891"]),
        ("2^{-100}", [r"\frac{1}{2^{100}}", "4^-50", "2**-100"], ["2^{-101}", "0.0"]),
        (r"\sqrt{2} \cdot 10^{-40}", [r"\frac{\sqrt2}{10^{40}}"], [r"\sqrt{3} \cdot 10^{-40}"]),
        ("(2e-8, 1)", ["(0.00000002, 1)"], ["(0.0, 1)"]),
        ("x = 2e-8", ["2e-8"], ["0.0"]),
        ("-5", ["\N{MINUS SIGN}5", "-5 degrees"], ["5"]),
        ("$1,250", [r"\$1250", "1{,}250.00", "1250 dollars", "€1250"], ["250", "1.25"]),
        (r"12.5\%", ["0.125", "12.5 percent"], ["0.12"]),
        (r"$2\sqrt{2}$", [r"\sqrt{8}", "2√2", r"\(2 \sqrt 2\)"], ["2"]),
        ("2e - 1", ["-1 + 2e"], ["0.2"]),
        ("3, 4", ["4 and 3", r"3}, \boxed{4"], ["4", "3"]),
        ("x^2 + 2xy", ["x(x + 2y)", "x² + 2xy"], ["x^2"]),
        (r"\text{east}", ["East", r"\text{East}"], ["seat"]),
        ("no solution", [r"\text{No solution}"], ["0"]),
        ("B", ["(B)", r"\text{B}"], ["C"]),
        ("48 + 24 = 72\n#### 72", ["72"], ["48"]),
        (r"Halve 1 to get $\boxed{\frac{1}{2}}$.", ["0.5"], ["1"]),
        (
            r"\begin{pmatrix} 1e-9 \\ 2 \end{pmatrix}",
            [r"\begin{pmatrix} 10^{-9} \\ 2 \end{pmatrix}"],
            [r"\begin{pmatrix} 0.0 \\ 2 \end{pmatrix}"],
        ),
    ],
)
def test_math_is_right_in_every_spelling(answer, right, wrong):
    paid = [one for one in right + wrong if rewards.math(rf"\boxed{{{one}}}", answer)]
    assert paid == right


@pytest.mark.parametrize(
    ("reward", "completion", "answer", "earned"),
    [
        (rewards.exact, " Paris\n", "Paris", 1),
        (rewards.exact, "It is Paris", "Paris", 0),
        (rewards.exact, "It is <answer>Paris</answer>", "Paris", 1),
        (rewards.exact, r"\boxed{72}", "48 + 24\n#### 72", 1),
        (rewards.exact, "....\n####\n#..#\n....", "#..#\n####\n#..#\n####", 0),
        (rewards.exact, "<answer>#.\n####\n.#</answer>", "#.\n####\n.#", 1),
        (rewards.exact, r"\boxed{a} x", r"\boxed{a} y", 0),
        (rewards.exact, "It is a city.\n#### Paris", "Paris", 1),
        (rewards.math, "<answer>4 + 5 = 9 eggs, so 9 * 2 = 18 dollars</answer>", "9", 0),
        (rewards.math, "<answer>3, maybe 5</answer>", "3", 0),
        (rewards.math, r"The answer is $\text{Evelyn}$.", r"\text{Evelyn}", 1),
        (rewards.math, "18", "\uff11\uff18", 1),
        (rewards.exact, "7", "7.0", 1),
        (rewards.exact, "4.5e6", "4500000", 1),
        (rewards.exact, "0.0", "2e-8", 0),
        (rewards.exact, "7", "007", 0),
        (rewards.math, r"So it is $\frac{2}{4}$.", "0.5", 1),
        (rewards.math, "So the mass is 2e-8 kg.", "0.00000002", 1),
        (rewards.math, r"2\sqrt{2}", "2", 0),
        (rewards.math, r"\boxed{0.\overline{3}}", "0", 0),
        (rewards.math, "答案是 $18$。", "18", 1),
        (rewards.math, "So 1,250 million.", "1.25e9", 1),
        (rewards.last_number, "3 + 4 = 7.", "7", 1),
        *((rewards.last_number, reply, "7", 0) for reply in ("17", "7.5", "-7", "7 or 8", "")),
    ],
)
def test_the_built_in_rewards(reward, completion, answer, earned):
    assert reward(completion, answer) == earned


@pytest.mark.parametrize("answer", ["NaN", "n/a", "2 hours 30 minutes"])
def test_math_refuses_an_answer_that_is_not_one_value(answer):
    with pytest.raises(ValueError, match=answer):
        rewards.expected_by_math(answer)


@pytest.mark.parametrize("piece", [r"\boxed{", "#### ", "<answer>", "</think>", "1", " ", "{"])
def test_a_reply_that_repeats_itself_does_not_hold_up_the_loop(piece):
    """These two run in the loop's own process."""
    began = time.process_time()
    for reward in (rewards.exact, rewards.last_number):
        assert reward("#### " + piece * 30_000 + "x", "18") == 0
    assert time.process_time() - began < 5
