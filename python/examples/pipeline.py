"""An experiment with layouts: one network, trained in 1, 2 and 4 stages with each schedule.

The data is generated: a sample's class is the position of the greatest of its first values.
"""

import time

import numpy as np
import troupe
from troupe import DataParallel, PipelineSchedule, Tensor, Weights

WIDTHS = [16, 128, 128, 128, 4]
STEPS = 200


def layer(number: int) -> DataParallel.Layer:
    def forward(weights: Weights, inputs: list[Tensor]) -> list[Tensor]:
        x, labels = inputs
        y = x @ weights[f"w{number}"]
        if number + 2 == len(WIDTHS):
            return [troupe.cross_entropy(y, labels).loss]
        return [troupe.relu(y), labels]

    return DataParallel.Layer([f"w{number}"], forward)


def main() -> None:
    random = np.random.default_rng(0)
    x = random.normal(size=(8192, WIDTHS[0])).astype(np.float32)
    labels = x[:, : WIDTHS[-1]].argmax(1)
    with troupe.Runtime(workers=4) as runtime:
        print(runtime.describe())
        parameters = {
            f"w{i}": runtime.worker(0).random(WIDTHS[i : i + 2], troupe.Normal(0, 0.1))
            for i in range(len(WIDTHS) - 1)
        }
        for stages in (1, 2, 4):
            for schedule in PipelineSchedule:
                trainer = DataParallel(
                    runtime.world(),
                    parameters,
                    [layer(i) for i in range(len(parameters))],
                    optimizer=troupe.AdamW(),
                    stages=stages,
                    micro_batches=4,
                    schedule=schedule,
                )
                loader = troupe.Loader(trainer.group, [x, labels], batch=256)
                start = time.perf_counter()
                for _ in range(STEPS):
                    trainer.step(loader.next(), rate=1e-3)
                loss = trainer.take_loss().get()
                each = 1e3 * (time.perf_counter() - start) / STEPS
                print(f"{stages} stages, {schedule.name:24} {each:6.2f} ms a step, loss {loss:.3f}")


if __name__ == "__main__":
    main()
