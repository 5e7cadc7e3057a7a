"""What `qkfuse.watch` returns, under any engine."""

from torch import Tensor

from qkfuse.supervisor import StepResult, Watch


class Handle:
    watch: Watch
    result: StepResult | None = None
    """The latest step."""

    @property
    def steps(self) -> int:
        """Optimizer steps so far, skipped ones included."""
        return self.watch.steps

    def record(self, **scalars: float | Tensor | None) -> None:
        """Adds values, such as `val_loss`, to the latest step. None is left out."""
        self.watch.record(**scalars)

    def close(self) -> None:
        """Stops watching, and frees `run_dir`. A run need not be closed."""
        self.watch.close()
