"""The protocol of Bell et al. (2020), on vectors of integers. It knows nothing of models or transports.

A round has four exchanges, which `Step` names. Each client adds to its vector a mask of its own, and a mask for each
neighbour, which that neighbour subtracts. Beforehand it shares out the two secrets behind those masks. For each
client, the server is then given one of them: that of its own mask if its vector came, and that of its pairs if not.
"""
