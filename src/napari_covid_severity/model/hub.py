"""Download ImageNet weights from the Hugging Face Hub."""

import os
from pathlib import Path

from ..errors import ModelError

HUB_FILE = "model.safetensors"
_MAX_TIMEOUT_SECONDS = 86_400


def fetch_imagenet_weights(name: str, offline_hint: str) -> Path:
    """Return the path of timm's pretrained weights, downloading them unless they are cached.

    Args:
        name: timm's architecture and tag, such as "resnet18.tv_in1k".
        offline_hint: Ends the `ModelError` if the download fails: how to use a manual copy.
    """
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read once, at import
    import huggingface_hub as hub
    from huggingface_hub import constants

    # A very large timeout, as may be configured for a slow mirror, overflows in the HTTP client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    repository = f"timm/{name}"
    if isinstance(cached_path := hub.try_to_load_from_cache(repository, HUB_FILE), str):
        return Path(cached_path)
    try:
        # Request the metadata first: when offline, the download would keep retrying.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, HUB_FILE), timeout=30)
        return Path(hub.hf_hub_download(repository, HUB_FILE))
    except Exception as error:  # the hub's and its HTTP client's errors share no narrower base
        raise ModelError(
            f"The weights {name} are not on this computer and could not be downloaded; it may be "
            f"offline. Connect once, or copy {HUB_FILE} from https://huggingface.co/{repository} "
            f"and {offline_hint}."
        ) from error
