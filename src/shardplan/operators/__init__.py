"""`OperatorInfo`, `Strategy`, and one small file for each operator family."""
