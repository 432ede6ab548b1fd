"""SBP rules by op family. An op with no rule runs on broadcast inputs: slow, never wrong."""
