"""The solvers of the sparse models. ``sparse_solver`` is the entry point, and ``objective`` states what is minimised.

``path_driver`` decides which gammas are solved, and a back end solves them: ``coordinate_descent`` on a CPU,
``proximal`` on a GPU. A block is one regression: one task, or all tasks if they are pooled.
"""
