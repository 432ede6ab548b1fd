from braidflow.tensor.wrapper import local_piece as local_piece
