"""The paper's FACoT files: one conversation per clip, with a model-written rationale in the last assistant message."""

from typing import Any

from thinkomni.text.answer import parse_answer


def parse_record(record: dict[str, Any]) -> dict[str, Any]:
    # In a prediction file, the assistant message is the prediction and `labels` is the ground truth.
    replies = [message["content"] for message in record.get("messages", ()) if message["role"] == "assistant"]
    answer = parse_answer(record["labels"] if "response" in record or not replies else replies[-1])
    return {
        "audio": record["audios"][0],
        "label": answer.label,
        "segments": answer.spans if answer.label == "partial" else (),
        "rationale": [vars(reason) for reason in answer.rationale],
        "rationale_method": "model-labelled: FACoT" if answer.rationale else None,
    }
