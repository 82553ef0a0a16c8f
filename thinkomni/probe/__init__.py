"""The layer study: linear probes that rank a speech encoder's layers for forgery detection."""
