"""A tiny random model of any image-text-to-text class, with its real processor class.

The layers are narrow, but images are cut up as in the default configs: so processor and model mostly agree.
"""

import inspect
import json
import re
from collections import Counter
from unittest import mock

import torch
import transformers
from support import architectures, vlms
from transformers import processing_utils
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.video_processing_utils import VideoProcessorMixin

from architectures.processor_repairs import BORROWED, REPAIRS, Repair

VOCAB_SIZE = 400
END_OF_TURN = "<|im_end|>"
PATCHING = {
    "patch_size": "patch_size",
    "merge_size": "spatial_merge_size",
    "temporal_patch_size": "temporal_patch_size",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class NoProcessor(Exception):
    """The class has no processor that runs without torchvision."""


def all_classes():
    return sorted(set(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()))


def processor_classes(name):
    """The class of the processor, and that of its image processor."""
    model_type = architectures.model_type_of(name)
    relative = BORROWED.get(model_type, model_type)
    names = [PROCESSOR_MAPPING_NAMES.get(relative), IMAGE_PROCESSOR_MAPPING_NAMES.get(relative, {}).get("pil")]
    if not names[0]:
        raise NoProcessor("transformers names none for it")
    if not names[1]:
        raise NoProcessor("it needs torchvision")
    classes = [getattr(transformers, class_name) for class_name in names]
    if any(getattr(found, "is_dummy", False) for found in classes):
        raise NoProcessor("it needs torchvision")
    return classes


def _tokenizer(processor_class, repair):
    """It has every special token that the processor's code spells out, or asks the tokenizer for."""
    source = inspect.getsource(inspect.getmodule(processor_class))
    asked = set(re.findall(r"tokenizer(?:\.|, \")(?!add_)(\w+_token)(?:_id)?\b", source))
    named = {name: f"<{name}>" for name in sorted(asked)}
    named |= {"bos_token": "<bos>", "eos_token": END_OF_TURN, "pad_token": "<pad>"} | repair.named_tokens
    spelled = sorted(set(re.findall(r"<[\w|:]+>|\[IMG\w*\]", source)))
    return vlms.tokenizer(named, ["<|im_start|>", *spelled, *repair.other_tokens])


def _image_processor(image_processor_class, config, repair):
    """It cuts the patches that the tower takes."""
    tower = getattr(config, "vision_config", None)
    settings = {}
    for own_name, tower_name in PATCHING.items():
        value = getattr(tower, tower_name, None)
        if hasattr(image_processor_class, own_name) and type(value) is int:
            settings[own_name] = value
    return image_processor_class(**settings | repair.image_processor)


def _processor(name, config, repair):
    processor_class, image_processor_class = processor_classes(name)
    parts = {
        "tokenizer": _tokenizer(processor_class, repair),
        "image_processor": _image_processor(image_processor_class, config, repair),
    }
    attributes = processor_class.get_attributes()
    if "video_processor" in attributes:
        parts["video_processor"] = VideoProcessorMixin()
    if "feature_extractor" in attributes:
        parts["feature_extractor"] = getattr(transformers, FEATURE_EXTRACTOR_MAPPING_NAMES[config.model_type])()
    lookup = processing_utils.transformers_module
    try:
        with mock.patch.object(lookup, "VideoProcessorMixin", VideoProcessorMixin, create=True):
            processor = processor_class(**parts, **repair.processor)
    except ImportError as error:
        raise NoProcessor("it needs another package") from error
    except AttributeError as error:
        if "VideoProcessorMixin" in str(error):
            raise NoProcessor("it needs torchvision") from error
        raise
    image = repair.placeholder or getattr(processor, "image_token", "")
    processor.chat_template = repair.beginning + TEMPLATE.replace("IMAGE", str(image))
    return processor


def _token_ids(settings, processor, feature_token):
    """The config's ids of special tokens, as the processor has them. One that it lacks is never used."""
    tokenizer = processor.tokenizer
    ids = {}
    for key, value in settings.items():
        match = re.fullmatch(r"(\w+_token)_(id|index)", str(key))
        if isinstance(value, dict):
            ids[key] = value | _token_ids(value, processor, feature_token)
        elif match:
            token = getattr(processor, match[1], None) or getattr(tokenizer, match[1], None)
            if match[1] == "image_token":
                token = feature_token
            if token:
                ids[key] = tokenizer.convert_tokens_to_ids(str(token))
            elif value is not None:
                ids[key] = VOCAB_SIZE - 1 - len(ids)
    return ids


def _most_repeated_token(processor):
    """The one that stands for an image's features."""
    chat = [{"role": "user", "content": [{"type": "image", "image": vlms.picture(0, (112, 112))}]}]
    [ids] = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")["input_ids"]
    [(token_id, count)] = Counter(token_id for token_id in ids.tolist() if token_id > 255).most_common(1)
    # Under cross-attention, an image is one token.
    is_one_token = count <= 2 and hasattr(processor, "image_token")
    return processor.image_token if is_one_token else processor.tokenizer.convert_ids_to_tokens(token_id)


def _merged(settings, changes):
    merged = dict(settings)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(settings.get(key), dict)
        merged[key] = _merged(settings[key], value) if is_nested else value
    return merged


def _save_processor(processor, folder):
    # Not the processor's own method, which in some classes wants a real video processor.
    processing_utils.ProcessorMixin.save_pretrained(processor, folder)
    path = folder / "processor_config.json"
    settings = json.loads(path.read_text())
    if "video_processor" in settings:
        # A release names a real class, and not the empty stand-in. No test uses it, so any will do.
        settings["video_processor"] = {"video_processor_type": "Qwen2VLVideoProcessor"}
    path.write_text(json.dumps(settings))


def save_tiny(folder, name):
    config = architectures.shrunk(architectures.published_config(name), vocab_size=VOCAB_SIZE)
    repair = REPAIRS.get(architectures.model_type_of(name), Repair())
    processor = _processor(name, config, repair)
    feature_token = _most_repeated_token(processor)
    settings = _merged(config.to_dict(), repair.config)
    config = type(config).from_dict(settings | _token_ids(settings, processor, feature_token))

    torch.manual_seed(0)
    model = architectures.build(getattr(transformers, name), config)
    architectures.randomize(model)
    with torch.no_grad():
        for weight in model.parameters():
            # Some gates start at zero, and would keep the images out.
            if weight.is_floating_point() and not weight.any():
                weight.normal_(std=0.2)
    model.save_pretrained(folder)
    _save_processor(processor, folder)
    return str(folder)
