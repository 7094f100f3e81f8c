"""Self-play, on two CPU cores: SmolLM2-135M learns both sides of a card game.

Four cards lie on the table. High takes one, and then Low takes another. High wins by as much as the
two are worth above two average cards, and Low by as much as they are worth below. One side's gain
is the other's loss, so a single reward would teach one of them to lose.

The mean reward of self-play says nothing about skill. So in held-out games, whose hands are never
trained on, the model takes one side against a fixed opponent that picks a card at random.
"""

import itertools
import random

import slicerl

SIGNS = {"High": 1, "Low": -1}
FORFEIT = -8.0  # For naming no card that is on the table. No move can lose more.
HELD_OUT_HANDS = 30


class HighLow:
    max_turns = 2

    def problems(self, split: str) -> list[slicerl.Problem]:
        chance = random.Random(0)
        hands = [chance.sample(hand, 4) for hand in itertools.combinations("123456789", 4)]
        chance.shuffle(hands)
        if split == "train":
            return [deal(hand, "High Low") for hand in hands[HELD_OUT_HANDS:]]
        return [deal(hand, side) for hand in hands[:HELD_OUT_HANDS] for side in SIGNS]

    async def play(self, problem: slicerl.Problem, policy: slicerl.Policy) -> slicerl.Score:
        hand, sides = problem.answer["hand"], problem.answer["sides"]
        table, story, roles, best = list(hand), "", [], []
        for side, sign in SIGNS.items():
            story += f"{side} takes "
            if side in sides:
                begun = {"role": "assistant", "content": story}
                card = await policy.reply([*problem.messages, begun])
                roles.append(side)
                if card not in table:  # The other side's move then has no result to learn from.
                    rewards = [None] * (len(roles) - 1) + [FORFEIT]
                    return slicerl.Score(FORFEIT, {"legal": 0, "best": 0, "won": 0}, rewards, roles)
                best.append(sign * int(card) == max(sign * int(other) for other in table))
            else:
                card = random.Random(problem.id).choice(table)
            table.remove(card)
            story += f"{card}. "

        margin = sum(map(int, hand)) / 2 - sum(map(int, table))
        rewards = [SIGNS[side] * margin for side in roles]
        parts = {"legal": 1, "best": sum(best) / len(best), "won": rewards[0] > 0}
        return slicerl.Score(rewards[0], parts, reply_rewards=rewards, roles=roles)


def deal(hand: list[str], sides: str) -> slicerl.Problem:
    """Returns a game in which the model plays `sides`."""
    messages = [
        {"role": "system", "content": "Each player takes a card."},
        {"role": "user", "content": f"Cards: {' '.join(hand)}"},
    ]
    answer = {"hand": hand, "sides": sides.split()}
    return slicerl.Problem(f"{''.join(hand)} {sides}", messages, answer)


env = HighLow()
config = slicerl.Config(
    run_dir="runs/self-play",
    steps=20,
    model=slicerl.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    # A move is one token, so every reply counts as truncated.
    sampling=slicerl.SamplingConfig(
        prompts_per_step=4,
        group_size=8,
        max_prompt_tokens=48,
        max_new_tokens=1,
        max_episode_tokens=64,
    ),
    learner=slicerl.LearnerConfig(learning_rate=2e-5),
    eval=slicerl.EvalConfig(samples=4),
)

if __name__ == "__main__":
    slicerl.main(config, env)
