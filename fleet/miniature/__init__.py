"""A miniature of Kimi K3, to rehearse on a CPU: K3's MoE block between ordinary attention layers.

It has random weights, and says nothing about the speed or the quality of the real model.
"""

from pathlib import Path

NAME = "kimi-k3-miniature"
MODEL_TYPE = "kimi_k3_miniature"
CONFIG_FILE = Path(__file__).with_name("config.json")
