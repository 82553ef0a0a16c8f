"""The FMIL training stages: the inputs that each stage uses and the parameters that it trains."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from thinkomni.model.checkpoint import get_trained_tensors
from thinkomni.model.network import ThinkOmni
from thinkomni.model.weights import create_initial_loader, load_nf4_decoder, load_parameters
from thinkomni.profile import Profile, StageName


@dataclass(frozen=True)
class Stage:
    name: StageName | Literal["cues", "frames"]
    trainable_prefixes: tuple[str, ...]  # of parameter names; in a pretrained module only LoRA adapters are trained
    use_acoustic: bool = False
    use_image: bool = False
    use_frame_loss: bool = False


def build_stages(profile: Profile) -> list[Stage]:
    thinker = ("decoder.", "lm_head.", "boundary_head.")
    has_lora = profile.training.acoustic_lora
    # LoRA changes the acoustic encoder's outputs, so the frame head must be trained with it.
    acoustic = ("fusion.", *(("acoustic.", "frame_head.") if has_lora else ("acoustic.mix", "frame_head.to_thinker.")))
    use_frame_loss = has_lora and profile.has_frame_head
    stages_by_name = {
        "sfa": Stage("sfa", (*thinker, "semantic.")),
        "afa": Stage("afa", (*thinker, *acoustic), use_acoustic=True, use_frame_loss=use_frame_loss),
        "mfr": Stage("mfr", (*thinker, "vision."), use_acoustic=profile.has_acoustic, use_image=True),
        "joint": Stage("joint", (*thinker, "semantic.", *acoustic, "vision."), True, True, use_frame_loss),
    }
    stages = [stages_by_name[name] for name in profile.training.stages]
    if profile.has_frame_head:
        stages.insert([stage.use_acoustic for stage in stages].index(True), Stage("frames", ("frame_head.",)))
    if profile.has_cue_input and "cues" in profile.training.schedule:
        stages.insert(0, Stage("cues", ("decoder.", "lm_head.")))
    return stages


def build_model(profile: Profile, device: torch.device, dtype: torch.dtype) -> ThinkOmni:
    """Load the initial weights, inject the LoRA adapters of all stages, and freeze every parameter."""
    model, weight_loader, training = ThinkOmni(profile), create_initial_loader(profile), profile.training
    if training.qlora:
        load_nf4_decoder(model, weight_loader, dtype, device)
    load_parameters(model, weight_loader, dtype=dtype, device=device)
    lora_prefixes = ("decoder.", "semantic.", "vision.", *["acoustic."] * training.acoustic_lora)
    target_modules = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and name.startswith(lora_prefixes) and not profile.is_scratch(f"{name}.")
    ]
    if target_modules:
        torch.manual_seed(training.seed)
        options = training.model_dump(include={"lora_alpha", "lora_dropout"})
        inject_adapter_in_model(LoraConfig(r=training.lora_rank, target_modules=target_modules, **options), model)
    for parameter in get_trained_tensors(model).values():
        parameter.data = parameter.data.float()  # small updates would round to zero in 16 bits
    if training.gradient_checkpointing:
        model.decoder.gradient_checkpointing_enable({"use_reentrant": False})
        for encoder in ("semantic", "acoustic", "vision"):
            if hasattr(model, encoder):
                getattr(model, encoder).gradient_checkpointing = True
    return model.requires_grad_(False)


def unfreeze_stage(model: ThinkOmni, stage: Stage) -> list[dict[str, Any]]:
    """Make only the parameters of `stage` trainable, and return them as optimiser parameter groups."""
    profile, training = model.profile, model.profile.training
    model.requires_grad_(False)
    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for name, parameter in get_trained_tensors(model).items():
        if name.startswith(stage.trainable_prefixes):
            if stage.name == "frames":
                learning_rate = training.frames_lr
            elif profile.is_scratch(name):
                learning_rate = training.scratch_lr
            else:
                learning_rate = training.decoder_lr if name.startswith("decoder.") else training.encoder_lr
            decay = training.weight_decay if parameter.dim() > 1 and not name.endswith("mix") else 0.0
            groups.setdefault((learning_rate, decay), []).append(parameter.requires_grad_())
    return [{"params": parameters, "lr": lr, "weight_decay": decay} for (lr, decay), parameters in groups.items()]


def set_training_mode(model: ThinkOmni, stage: Stage) -> None:
    """Enable dropout only in the modules that `stage` trains, so that frozen modules behave as at inference."""
    for name, module in model.named_children():
        module.train(f"{name}." in stage.trainable_prefixes)
