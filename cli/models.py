"""The MODEL argument of a command."""

from pathlib import Path

from nnhal.client import Blocking, Device, PreparedModel
from nnhal.hal.loading import require_signature


def prepare(device: Device[Blocking], model: str, signature: str | None = None) -> PreparedModel[Blocking]:
    """A model file, or else the name of one of the server's models. A long upload shows its progress."""
    if not Path(model).exists() and model in device.list_models():
        named = device.open(model)
        require_signature(named.signatures, signature)
        return named
    bar = None

    def show(sent: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            from tqdm import tqdm

            bar = tqdm(
                desc="uploading", total=total, unit="B", unit_scale=True, delay=0.5, leave=False, disable=None
            )
        bar.update(sent - bar.n)

    try:
        return device.prepare(model, signature=signature, progress=show)
    finally:
        if bar is not None:
            bar.close()
