"""From divergences between clients to their weights α* and to groups: pure functions over arrays.

Equations, theorems and algorithms are numbered as in Ding and Wang, "Collaborative Learning by
Detecting Collaboration Partners", NeurIPS 2022. The notation is theirs too:

    N   the number of clients
    m   (N,) each client's number of examples, `sizes` in the code
    Ξ   (N, N) how far apart two clients' distributions are, `divergence`
    A   (N, N) `weights`, whose row i is α*_i: the mix of all clients' data that suits client i
    U   (N, N) how alike two clients' mixes are, `similarity`

`weights` computes A. `aclmm` and `aclc` are the paper's two ways from A to groups.
"""
