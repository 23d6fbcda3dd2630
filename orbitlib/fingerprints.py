"""Short names for settings and inputs, by which a run knows what was already done."""

import hashlib
import json


def fingerprint(*values: object) -> str:
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]
