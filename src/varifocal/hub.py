"""A first question to the Hugging Face hub. If it is down, a download would retry in silence for up to a minute."""

TIMEOUT_SECONDS = 10


def ask_once(url: str) -> None:
    """Raise the client's own error, unless the hub answers that it has this file."""
    import huggingface_hub  # slow to import, and most runs never need it

    huggingface_hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
