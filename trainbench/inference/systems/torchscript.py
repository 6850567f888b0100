"""An object detector in a TorchScript file, which is how MLPerf publishes its RetinaNet."""

from contextlib import suppress

import numpy as np
import torch

from trainbench.core.errors import BadInput
from trainbench.core.files import expanded
from trainbench.core.importing import install_command
from trainbench.inference.samples import Sample
from trainbench.inference.systems.inputs import read_image
from trainbench.inference.systems.pretrained import set_up_torch


class Detector:
    """The model maps a batch of images to a mapping of `boxes`, `scores` and `labels` for each."""

    def __init__(
        self, model: str | None, side: int, threads: int | None = None, device: str = "auto"
    ) -> None:
        if not model:
            raise BadInput("Set system.model to the TorchScript file, as resnext50_32x4d_fpn.pth.")
        with suppress(ImportError, RuntimeError):
            import torchvision  # noqa: F401  (it registers operators such as nms)
        self.side, (self.device, _) = side, set_up_torch("float32", threads, device)
        try:
            self.model = torch.jit.load(expanded(model), map_location=self.device).eval()
        except (RuntimeError, ValueError) as error:
            raise BadInput(
                f"Cannot load {model} (system.model) as TorchScript. If it needs torchvision, run "
                f"{install_command('retinanet')}. {' '.join(str(error).split())[:300]}"
            ) from error

    def prepare(self, sample: Sample) -> torch.Tensor:
        image = torch.from_numpy(np.array(read_image(sample.input))).permute(2, 0, 1)[None] / 255
        # The reference resizes with OpenCV, which unlike Pillow does not smooth the image first.
        return torch.nn.functional.interpolate(image, (self.side, self.side), mode="bilinear")[0]

    @torch.inference_mode()
    def predict(self, images: list[torch.Tensor]) -> list[torch.Tensor]:
        found = self.model(torch.stack(images).to(self.device))
        if isinstance(found, tuple):  # scripted torchvision models return their losses first
            found = found[1]
        columns = ([one["boxes"] / self.side, one["scores"], one["labels"]] for one in found)
        return [torch.column_stack(of_image).cpu() for of_image in columns]
