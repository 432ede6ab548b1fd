"""What existing OneFlow programs need: the name `oneflow`, and its way of printing."""
