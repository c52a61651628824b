"""LoRA layers beside the weights. Merged in half precision, a small update would round away."""

import re
import statistics
from collections.abc import Mapping
from typing import Any

import torch

from tiif_ray.checkpoints.lora_formats import LoraLayer
from tiif_ray.errors import ModelError

_ADAPTER_NAME = "default"


class LoraManager:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        self.components: set[str] = set()
        """The components that have LoRA layers."""
        self._modules = modules
        self._layers: list[tuple[Any, LoraLayer]] = []
        self._scale = 1.0

    def add(self, component: str, layers: Mapping[str, LoraLayer]) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        module = self._modules[component]
        ranks = {name: len(layer.down) for name, layer in layers.items()}
        rank = statistics.mode(ranks.values())
        config = LoraConfig(
            r=rank,
            # As a list, the names would match as suffixes too.
            target_modules="|".join(map(re.escape, layers)),
            rank_pattern={f"^{re.escape(name)}": r for name, r in ranks.items() if r != rank},
            use_dora=any(layer.magnitude is not None for layer in layers.values()),
            lora_bias=any(layer.bias is not None for layer in layers.values()),
        )
        self.components.add(component)
        inject_adapter_in_model(config, module, _ADAPTER_NAME)
        module.eval().requires_grad_(False)
        for name, weights in layers.items():
            layer = module.get_submodule(name)
            for role, parameter in _get_parameters(layer).items():
                if (tensor := getattr(weights, role)) is None:
                    raise ModelError(f"the LoRA's layer {name} lacks its {role} tensor.")
                parameter.copy_(tensor.reshape(parameter.shape))
            layer.scaling[_ADAPTER_NAME] = 1.0
            self._layers.append((layer, weights))

    def set_scale(self, scale: float | None) -> bool:
        """Apply the `lora_scale` setting, and return whether anything changed."""
        if scale is not None and not self.components:
            raise ModelError(f"lora_scale={scale} has no effect: the checkpoint is not a LoRA.")
        scale = 1.0 if scale is None else scale
        if scale == self._scale:
            return False
        for layer, weights in self._layers:
            parameters = _get_parameters(layer)
            if parameters["up"].is_meta:  # Sequentially offloaded, and therefore never compiled.
                layer.scaling[_ADAPTER_NAME] = scale
                continue
            # Compiled code treats a Python number as a constant, so the scale goes into a tensor.
            for role in parameters.keys() & {"up", "bias"}:
                scaled = getattr(weights, role) * scale
                parameters[role].copy_(scaled.reshape(parameters[role].shape))
        self._scale = scale
        return True

    def remove(self) -> set[str]:
        """Remove every LoRA layer, and return the components that had any."""
        from diffusers.utils import recurse_remove_peft_layers

        removed, self.components, self._layers, self._scale = self.components, set(), [], 1.0
        for name in removed:
            recurse_remove_peft_layers(self._modules[name])
            vars(self._modules[name]).pop("peft_config", None)
        return removed


def _get_parameters(layer: Any) -> dict[str, torch.Tensor]:
    """The parameters of a PEFT layer, by the field of LoraLayer that they hold."""
    if _ADAPTER_NAME in layer.lora_embedding_A:
        down, up = layer.lora_embedding_A[_ADAPTER_NAME], layer.lora_embedding_B[_ADAPTER_NAME]
        parameters = {"down": down, "up": up}
    else:
        down, up = layer.lora_A[_ADAPTER_NAME], layer.lora_B[_ADAPTER_NAME]
        parameters = {"down": down.weight, "up": up.weight, "bias": up.bias}
    if _ADAPTER_NAME in layer.lora_magnitude_vector:
        parameters["magnitude"] = layer.lora_magnitude_vector[_ADAPTER_NAME].weight
    return {role: parameter for role, parameter in parameters.items() if parameter is not None}
