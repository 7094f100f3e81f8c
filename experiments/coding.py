"""SmolLM2-135M learns to write small Python functions, which are tested in a sandbox.

A model wrote the tasks. Every fourth is held out, so no function of the evaluation is trained on.
"""

import slicerl

# Each is a function's name, what it returns, and the expression from which its tests are made.
OF_A_NUMBER = [
    ("double", "x times 2", "x * 2"),
    ("square", "the square of x", "x * x"),
    ("is_even", "whether x is even", "x % 2 == 0"),
    ("triple", "x times 3", "x * 3"),
    ("negate", "minus x", "-x"),
    ("successor", "x plus 1", "x + 1"),
    ("is_positive", "whether x is positive", "x > 0"),
    ("cube", "the cube of x", "x**3"),
    ("half", "x divided by 2", "x / 2"),
    ("magnitude", "the absolute value of x", "abs(x)"),
    ("is_zero", "whether x is zero", "x == 0"),
    ("is_odd", "whether x is odd", "x % 2 == 1"),
    ("as_text", "x as a string", "str(x)"),
    ("add_ten", "x plus 10", "x + 10"),
    ("modulo_three", "x modulo 3", "x % 3"),
    ("predecessor", "x minus 1", "x - 1"),
    ("times_ten", "x times 10", "x * 10"),
    ("minus_five", "x minus 5", "x - 5"),
    ("is_large", "whether x is greater than 5", "x > 5"),
    ("is_negative", "whether x is negative", "x < 0"),
]
OF_TWO_NUMBERS = [
    ("add", "the sum of a and b", "a + b"),
    ("subtract", "a minus b", "a - b"),
    ("larger", "the larger of a and b", "max(a, b)"),
    ("multiply", "the product of a and b", "a * b"),
    ("divide", "a divided by b", "a / b"),
    ("power", "a to the power b", "a**b"),
    ("is_equal", "whether a equals b", "a == b"),
    ("smaller", "the smaller of a and b", "min(a, b)"),
    ("average", "the average of a and b", "(a + b) / 2"),
    ("is_less", "whether a is less than b", "a < b"),
    ("distance", "the absolute difference of a and b", "abs(a - b)"),
    ("remainder", "a modulo b", "a % b"),
]
OF_A_STRING = [
    ("shout", "the string s in upper case", "s.upper()"),
    ("length", "the length of the string s", "len(s)"),
    ("reverse", "the string s reversed", "s[::-1]"),
    ("whisper", "the string s in lower case", "s.lower()"),
    ("first_char", "the first character of s", "s[0]"),
    ("words", "the list of the words in s", "s.split()"),
    ("twice", "the string s repeated twice", "s * 2"),
    ("last_char", "the last character of s", "s[-1]"),
    ("trim", "s without the spaces at its ends", "s.strip()"),
    ("count_a", "how often 'a' occurs in s", "s.count('a')"),
    ("capitalize", "the string s capitalized", "s.capitalize()"),
    ("is_palindrome", "whether s equals its reverse", "s == s[::-1]"),
]
OF_A_LIST = [
    ("total", "the sum of the list xs", "sum(xs)"),
    ("largest", "the maximum of the list xs", "max(xs)"),
    ("first", "the first item of the list xs", "xs[0]"),
    ("smallest", "the minimum of the list xs", "min(xs)"),
    ("in_order", "the list xs sorted", "sorted(xs)"),
    ("mean", "the mean of the list xs", "sum(xs) / len(xs)"),
    ("backwards", "the list xs reversed", "xs[::-1]"),
    ("size", "the length of the list xs", "len(xs)"),
    ("second", "the second item of the list xs", "xs[1]"),
    ("has_zero", "whether 0 is in the list xs", "0 in xs"),
    ("as_set", "the list xs as a set", "set(xs)"),
    ("last", "the last item of the list xs", "xs[-1]"),
]
KINDS = [
    ("x", OF_A_NUMBER, ["4", "7", "0", "-3"]),
    ("a, b", OF_TWO_NUMBERS, ["7, 2", "3, 8", "4, 4"]),
    ("s", OF_A_STRING, ["'Banana split'", "'level'", "' hi There '"]),
    ("xs", OF_A_LIST, ["[3, 9, 1, 4]", "[5, 0]", "[2, 8, 2]"]),
]
WORDINGS = [
    "Write a Python function {call} that returns {what}.",
    "Define {call} in Python. It returns {what}.",
    "I need a Python function {call} to return {what}.",
]


def rows(held_out: bool) -> list[dict[str, str]]:
    found = []
    for parameters, functions, inputs in KINDS:
        for number, (name, what, expression) in enumerate(functions):
            if (number % 4 == 3) != held_out:
                continue
            right = f"(lambda {parameters}: {expression})"
            tests = "\n".join(f"assert {name}({one}) == {right}({one})" for one in inputs)
            for wording in WORDINGS:
                prompt = wording.format(call=f"{name}({parameters})", what=what)
                found.append({"prompt": prompt, "tests": tests})
    return found


env = slicerl.Code(train=rows(False), eval=rows(True), system_prompt="Reply with code only.")
config = slicerl.Config(
    run_dir="runs/coding",
    steps=16,
    model=slicerl.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    env=slicerl.EnvConfig(grader_timeout=10),
    sampling=slicerl.SamplingConfig(
        prompts_per_step=4, group_size=8, max_prompt_tokens=64, max_new_tokens=32
    ),
    learner=slicerl.LearnerConfig(learning_rate=2e-5, decay="linear"),
    eval=slicerl.EvalConfig(samples=4),
)

if __name__ == "__main__":
    slicerl.main(config, env)
