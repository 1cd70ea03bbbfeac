"""Finds the shapes that a layer takes, by trying it. Runs in an engine's environment."""

import json
import os
import sys
import traceback

WHOLE = 2048
STEPS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


def size_for(step):
    """A size that is a multiple of this step, and of no larger one."""
    return WHOLE - step if step < STEPS[-1] else WHOLE


def find_tiles(takes, likely=()):
    """The smallest pairs of outputs and inputs of whose multiples `takes` accepts a matrix.

    `likely` is an earlier answer, which is quicker to confirm than to find.
    """
    answers = {}

    def works(outputs, inputs):
        if min(outputs, inputs) < 1:
            return False
        if (outputs, inputs) not in answers:
            answers[outputs, inputs] = takes(size_for(outputs), size_for(inputs))
        return answers[outputs, inputs]

    largest = STEPS[-1]
    if likely:
        wider = [outputs // 2 for outputs, _ in likely] + [largest]
        deeper = [largest] + [inputs // 2 for _, inputs in likely]
        if all(works(*tile) for tile in likely) and not any(map(works, wider, deeper)):
            return likely
    if not works(largest, largest):
        return []
    tiles = []
    outputs = inputs = largest
    while works(outputs // 2, largest):
        outputs //= 2
    while outputs <= largest and inputs > 1:
        found = inputs
        while works(outputs, found // 2):
            found //= 2
        if found < inputs or not tiles:
            tiles.append((outputs, found))
        inputs = found
        outputs *= 2
    return tiles


def written(tiles):
    return " ".join(f"{outputs}x{inputs}" for outputs, inputs in tiles)


def described(error):
    """An error, and the line of the engine that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "/torch/" not in frame.filename and "pretended" not in frame.filename]
    words = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {words} ({os.path.basename(own[-1].filename)}:{own[-1].lineno})"


def answer_on_each_card(pretend, load_questions):
    """Reads questions by capability from the file in argv, and prints the answers.

    An engine remembers its card, so each card gets a process, forked after the imports that all share.
    """
    with open(sys.argv[1]) as file:
        asked = json.load(file)
    answers = {}
    for card, questions in asked.items():
        reading, writing = os.pipe()
        child = os.fork()
        if not child:
            try:
                pretend(tuple(map(int, card.split("."))))
                module = load_questions()
                with open(writing, "w") as pipe:
                    json.dump([getattr(module, name)(*arguments) for name, *arguments in questions], pipe)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.close(writing)
        with open(reading) as pipe:
            answers[card] = json.load(pipe)
        os.waitpid(child, 0)
    print("\n" + json.dumps(answers))
