"""The encoders with the runtime's interface. Export traces these modules, and the float back end runs them."""

import torch
from torch import Tensor, nn

from thinkomni.inference.protocols import GraphName
from thinkomni.model.network import ThinkOmni
from thinkomni.model.safe import Padding
from thinkomni.profile import Profile

_SUBMODULE_NAMES: dict[GraphName, tuple[str, ...]] = {
    "acoustic": ("acoustic", "frame_head"),
    "semantic": ("semantic",),
    "fusion": ("fusion", "frame_head"),
    "vision": ("vision",),
}


def list_graphs(profile: Profile) -> list[GraphName]:
    is_enabled = {"acoustic": profile.has_acoustic, "fusion": profile.has_acoustic, "vision": profile.has_image}
    return [graph for graph in _SUBMODULE_NAMES if is_enabled.get(graph, True)]


class EncoderGraph(nn.Module):
    """Runs `graph` on the output of `features.build_<graph>_input`, or of `encoding.build_fusion_input`.

    "acoustic" returns `mix` and, with a frame head, `states` and `logits`. The other graphs return `tokens`.
    """

    def __init__(self, model: ThinkOmni, graph: GraphName) -> None:
        super().__init__()
        self.model, self.graph = model, graph
        self.submodule_names = [name for name in _SUBMODULE_NAMES[graph] if hasattr(model, name)]

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.graph == "acoustic":
            layers = self.model.acoustic(inputs["waveform"], inputs.get("frames"))
            return self.model.run_acoustic_heads(layers, inputs.get("lines"))
        if self.graph == "fusion":
            return {"tokens": self.model.fuse(inputs["semantic"], inputs["mix"], inputs.get("states"))}
        return {"tokens": self.model.get_submodule(self.graph)(**inputs)}


class BatchedEncoderGraph(EncoderGraph):
    """Runs `graph` on the output of `padding.stack_clips`. The outputs are float32, with a leading batch axis."""

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = self._run_acoustic(inputs) if self.graph == "acoustic" else {"tokens": self._compute_tokens(inputs)}
        return {name: value.float() for name, value in outputs.items()}

    def _run_acoustic(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        model, mask = self.model, inputs["valid_frames"]
        layers = model.acoustic.forward_batch(inputs["waveform"], inputs["valid_samples"], inputs["frames"], mask)
        outputs = {"mix": model.acoustic.mix_layers(layers)}
        if model.profile.has_frame_head:
            features = torch.cat(layers, dim=2).to(mask.dtype)
            outputs["states"], outputs["logits"] = model.frame_head([features], mask[..., None], inputs.get("lines"))
        return outputs

    def _compute_tokens(self, inputs: dict[str, Tensor]) -> Tensor:
        dtype = next(self.model.get_submodule(self.graph).parameters()).dtype
        if self.graph == "fusion":
            padding = Padding(inputs["alignment"], inputs["valid_tokens"], inputs["valid_frames"])
            return self.model.fuse(inputs["semantic"].to(dtype), inputs["mix"].to(dtype), inputs.get("states"), padding)
        # Audio blocks and image windows are independent of each other, so the clips are concatenated.
        flattened = {name: value.flatten(0, 1) for name, value in inputs.items()}
        if self.graph == "semantic":
            return self.model.semantic(flattened["mel"].to(dtype), flattened["valid"], inputs["pairs"])
        clip_count = inputs["patches"].shape[0]
        tokens = self.model.vision(**flattened | {"patches": flattened["patches"].to(dtype)}, clip_count=clip_count)
        return tokens.unflatten(0, (clip_count, -1))
