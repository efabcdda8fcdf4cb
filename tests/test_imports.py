import grimp
import numpy as np
from scipy.sparse.csgraph import connected_components


def test_no_modules_import_each_other():
    graph = grimp.build_graph("neuromtl", cache_dir=None)
    modules = np.array(sorted(graph.modules))
    adjacency = np.array([np.isin(modules, list(graph.find_modules_directly_imported_by(name))) for name in modules])
    labels = connected_components(adjacency, connection="strong")[1]
    assert modules[np.bincount(labels)[labels] > 1].tolist() == []
