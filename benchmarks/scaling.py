"""Alternates the step of `race.py` with those of ten times the batch and four times the length.

python benchmarks/scaling.py
"""

from race import CPU_SETTINGS, OURS, answer, race, recipe_of, start_ours

CHANGES = {
    OURS: [],
    "ten times the batch": ["train.batch_size=160"],
    "four times the length": ["train.sequence_length=512"],
}


def main() -> None:
    contenders = {
        name: start_ours(recipe_of("small", CPU_SETTINGS + changes))
        for name, changes in CHANGES.items()
    }
    for process in contenders.values():
        answer(process)
    results = race(contenders, steps=1, rounds=3)
    usual = results.pop(OURS)
    for name, each in results.items():
        work = [one["model_flops_per_second"] * one["step_seconds"] for one in (each, usual)]
        print(
            f"{name}: {work[0] / work[1]:.1f} × the work, {each['ratio']:.1f} × the time, "
            f"{each['peak_memory_mb'] / usual['peak_memory_mb']:.2f} × the memory"
        )


if __name__ == "__main__":
    main()
