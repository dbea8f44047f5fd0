"""A Kimi-K2.5 model without weights, which is served through vLLM's multimodal processor."""

import base64
import io
import json

from PIL import Image
from vllm import ModelRegistry
from vllm.model_executor.models.kimi_k25 import KimiK25ForConditionalGeneration

# Older releases run the model's own image processor; newer ones read only its settings.
IMAGE_PROCESSOR = """
import torch
from transformers import BaseImageProcessor, BatchFeature

class FakeImageProcessor(BaseImageProcessor):
    num_frames_per_chunk = 4

    def get_grid(self, media):
        frames = media.get("video_chunk") or [media["image"]]
        return [len(frames), *(min(-(-side // 28) * 2, 32) for side in frames[0].size)]

    def media_tokens_calculator(self, media):
        _, rows, columns = self.get_grid(media)
        return rows * columns // 4

    def preprocess(self, medias, return_tensors=None, **_):
        grids = torch.tensor([self.get_grid(media) for media in medias])
        pixels = torch.zeros(int(grids.prod(-1).sum()), 3, 14, 14)
        return BatchFeature({"pixel_values": pixels, "grid_thws": grids})
"""
MEDIA_CONFIG = {
    "patch_size": 14,
    "merge_kernel_size": 2,
    "temporal_merge_kernel_size": 4,
    "in_patch_limit": 1024,
    "in_patch_limit_each_frame": 1024,
    "in_patch_limit_video": None,
    "patch_limit_on_one_side": 32,
    "fixed_output_tokens": None,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def add_vision(directory):
    """Convert the harness model in `directory` to a K2.5 model, and return `directory`."""
    architecture = KimiK25ForConditionalGeneration.__name__
    ModelRegistry.register_model(architecture, KimiK25ForConditionalGeneration)
    text_config = json.loads((directory / "config.json").read_text())
    text_config.update(model_type="deepseek_v3", architectures=["DeepseekV3ForCausalLM"])
    config = {"model_type": "kimi_k25", "architectures": [architecture], "text_config": text_config}
    (directory / "config.json").write_text(json.dumps({**config, "use_unified_vision_chunk": True}))
    (directory / "image_processor.py").write_text(IMAGE_PROCESSOR)
    settings = {"auto_map": {"AutoImageProcessor": "image_processor.FakeImageProcessor"}}
    settings["media_proc_cfg"] = MEDIA_CONFIG
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return directory


def build_image_message(text, shade=0):
    """Return a user message with `text` and an image whose color depends on `shade`."""
    Image.new("RGB", (224, 224), (shade % 256, 0, 0)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts}
