"""Graders, in a file that a grader process imports quickly."""

import re
import time


def share_of_a(response, answer):
    """A task that a tiny model learns in a few steps. Special tokens do not count."""
    return re.sub("<.*?>", "", response).count("a") / 8


def hanging(response, answer):
    if answer == 3:
        time.sleep(600)
    return len(response)
