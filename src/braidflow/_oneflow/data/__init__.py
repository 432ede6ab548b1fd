"""OneFlow's data readers, their decoders and the image pipeline.

Read `streams` (reading and decoding ahead), then `buffers` (the values that pass between the
modules, eagerly and in jobs), then `readers`. The other files are one format or family each.
"""
