"""A divergence of your own, beside ACLMM's: `python examples/new_divergence.py`.

The clients see the same mix of digits, but in three groups that name them differently. ACLMM's
divergence compares label counts, and so cannot see that. This one compares each class's mean image.
"""

import tempfile

import numpy as np

import aclmpi


class ClassMeans:
    def summary(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Runs where the client is, on its standardised inputs and its class numbers."""
        members = np.eye(10)[y]
        return members.T @ x.reshape(len(x), -1) / members.sum(0).clip(1)[:, None]

    def distance(self, a: np.ndarray, b: np.ndarray) -> float:
        """One minus the cosine: 0 for clients that agree, and about 1 for unrelated ones."""
        return float(1 - np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def main() -> None:
    shift = {"kind": "permutation", "groups": 3}
    data = {"source": "digits", "clients": 9, "samples": 900, "shift": shift}
    for name, divergence in (("label-js", "label-js"), ("class means", ClassMeans)):
        config = {
            "data": data,
            "methods": ["aclmm"],
            "plan": {"divergence": divergence, "groups": 3},
        }
        with tempfile.TemporaryDirectory() as folder:
            found = aclmpi.run(config, folder)["methods"]["aclmm"]
        print(f"{name:<12} accuracy {found['accuracy']:.1%}  groups {found['groups']}")


if __name__ == "__main__":
    main()
