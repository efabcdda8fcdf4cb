"""The works that a methods text can cite, keyed by the citation as it appears there."""

from neuromtl.report.sections import anatomy

REFERENCES = {
    "ADHD-200 Consortium, 2012": "The ADHD-200 Consortium. The ADHD-200 Consortium: a model to advance the "
    "translational potential of neuroimaging in clinical neuroscience. Frontiers in Systems Neuroscience 6, 62, 2012.",
    **anatomy.REFERENCES,
    "Craddock et al., 2012": "R. C. Craddock et al. A whole brain fMRI atlas generated via spatially constrained "
    "spectral clustering. Human Brain Mapping 33, 1914-1928, 2012.",
    "Cui et al., 2022": "H. Cui et al. BrainGB: a benchmark for brain network analysis with graph neural networks. "
    "IEEE Transactions on Medical Imaging, 2022.",
    "Di Martino et al., 2014": "A. Di Martino et al. The autism brain imaging data exchange: towards a large-scale "
    "evaluation of the intrinsic brain architecture in autism. Molecular Psychiatry 19, 659-667, 2014.",
    "Hand and Till, 2001": "D. J. Hand and R. J. Till. A simple generalisation of the area under the ROC curve for "
    "multiple class classification problems. Machine Learning 45, 171-186, 2001.",
    "Haufe et al., 2014": "S. Haufe et al. On the interpretation of weight vectors of linear models in "
    "multivariate neuroimaging. NeuroImage 87, 96-110, 2014.",
    "Huang, Liu and Tan": "Z.-A. Huang, R. Liu and K. C. Tan. Multi-task learning for efficient diagnosis of ASD "
    "and ADHD using resting-state fMRI data.",
    "Johnson et al., 2007": "W. E. Johnson, C. Li and A. Rabinovic. Adjusting batch effects in microarray "
    "expression data using empirical Bayes methods. Biostatistics 8, 118-127, 2007.",
    "Kan et al., 2022": "X. Kan et al. Brain Network Transformer. NeurIPS 2022.",
    "Kawahara et al., 2017": "J. Kawahara et al. BrainNetCNN: convolutional neural networks for brain networks; "
    "towards predicting neurodevelopment. NeuroImage 146, 1038-1049, 2017.",
    "Kendall et al., 2018": "A. Kendall, Y. Gal and R. Cipolla. Multi-task learning using uncertainty to weigh "
    "losses for scene geometry and semantics. CVPR 2018.",
    "Ma et al., 2018": "J. Ma et al. Modeling task relationships in multi-task learning with multi-gate "
    "mixture-of-experts. KDD 2018.",
    "Nadeau and Bengio, 2003": "C. Nadeau and Y. Bengio. Inference for the generalization error. Machine "
    "Learning 52, 239-281, 2003.",
    "Platt, 1999": "J. Platt. Probabilistic outputs for support vector machines and comparisons to regularized "
    "likelihood methods. Advances in Large Margin Classifiers, 61-74, 1999.",
    "Popov et al., 2024": "P. Popov et al. A simple but tough-to-beat baseline for fMRI time-series classification. "
    "NeuroImage 303, 120909, 2024.",
    "Quinton and Rey, 2024": "P. Quinton and V. Rey. Jacobian descent for multi-objective optimization. "
    "arXiv:2406.16232, 2024.",
    "Satterthwaite et al., 2014": "T. D. Satterthwaite et al. Neuroimaging of the Philadelphia Neurodevelopmental "
    "Cohort. NeuroImage 86, 544-553, 2014.",
    "Shen et al., 2017": "X. Shen et al. Using connectome-based predictive modeling to predict individual behavior "
    "from brain connectivity. Nature Protocols 12, 506-518, 2017.",
    "Spisak, 2022": "T. Spisak. Statistical quantification of confounding bias in machine learning models. "
    "GigaScience 11, giac082, 2022.",
    "Tang et al., 2020": "H. Tang et al. Progressive layered extraction (PLE): a novel multi-task learning (MTL) "
    "model for personalized recommendations. RecSys 2020.",
    "Varoquaux et al., 2010": "G. Varoquaux et al. Detection of brain functional-connectivity difference in "
    "post-stroke patients using group-level covariance modeling. MICCAI 2010.",
    "Zhang et al., 2018": "H. Zhang et al. mixup: beyond empirical risk minimization. ICLR 2018.",
    "Zhu et al., 2018": "X. Zhu, H. Li and Y. Fan. Parameter-free centralized multi-task learning for "
    "characterizing developmental sex differences in resting state functional connectivity. AAAI 2018.",
}
