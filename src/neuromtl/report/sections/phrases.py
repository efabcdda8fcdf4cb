"""The phrase of a methods text for each option of ``features`` and ``model``. Braces name its config keys."""

TANGENT = (
    "Connectomes were projected on the tangent space at the training subjects' {reference} mean "
    "(Varoquaux et al., 2010)"
)
MMOE = "a multi-gate mixture of {experts} experts of {hidden} units (Ma et al., 2018; Huang, Liu and Tan)"
#: Format strings by option name. Their fields are the keys of the config group.
FEATURES = {
    "pearson": "The features were the correlations between all pairs of regions.",
    "partial": "The features were the partial correlations between all pairs of regions, from each subject's "
    "correlation matrix shrunk towards the identity by {shrinkage}.",
    "gbfs": "Edges were chosen by graph-based feature selection (Huang, Liu and Tan), with alpha {alpha} and "
    "{neighbours} neighbours.",
    "tangent": TANGENT + ", with shrinkage {shrinkage}.",
    "tangent_views": TANGENT + ", with shrinkages {shrinkage} side by side.",
    "sklearn": "The features were made from the correlations by scikit-learn's {estimator}.",
    "log_views": "The features were the edges of the matrix logarithm of each subject's correlation matrix, shrunk "
    "towards the identity by {shrinkage}, with smaller views of the same scan, each scaled within its subject.",
    "pretrained": "Features were computed by the steps learned in pretraining, without refitting.",
}
WEIGHT_PRESERVING_FEATURES = ("pearson", "tangent", "tangent_views")
MODELS = {
    "mmoe": MMOE,
    "mmoe_finetune": MMOE + ", whose towers were then tuned alone for {tuning_epochs} epochs",
    "finetune": "a pretrained network whose bottom layers were frozen (Huang, Liu and Tan)",
    "shared_bottom": "a network with a shared layer of {hidden} units and a tower for each task",
    "single_task": "a separate network for each task, with a first layer of {hidden} units",
    "brainnetcnn": "BrainNetCNN (Kawahara et al., 2017), with edge-to-edge layers of {channels} channels and a "
    "node-to-graph layer of {hidden} units",
    "brain_transformer": "a Brain Network Transformer (Kan et al., 2022), with {layers} layers of {heads} attention "
    "heads and a readout of up to {clusters} clusters",
    "gcn": "a graph convolutional network (Cui et al., 2022), with {layers} layers of {hidden} units",
    "mean_mlp": "meanMLP (Popov et al., 2024): a perceptron of {hidden} hidden units, averaged over volumes",
    "ple": "progressive layered extraction (Tang et al., 2020), with {layers} levels of {shared_experts} shared and "
    "{experts} task-specific experts of {hidden} units",
    "torch": "the PyTorch network {network}",
    "centralized": "centralized multi-task square-root regression (Zhu et al., 2018), with the '{penalty}' "
    "penalty and gamma {gamma}",
    "sklearn": "scikit-learn's {estimator}, fitted to each task",
    "centralized_ridge": "ridge regression with a penalty alpha of {alpha} times the features' total variance",
    "cpm": "connectome-based predictive modelling (Shen et al., 2017): least squares on the summed edges that "
    "correlated with the training targets at a p below {threshold} (networks used: {networks})",
    "logistic": "L2-penalised logistic regression, with a C of {C} over the features' total variance",
    "svm": "a support vector machine (kernel: {kernel}), with a C of {C} over the centred kernel's mean diagonal",
    "kernel_ridge": "kernel ridge regression (kernel: {kernel}; gamma: {gamma}), with a penalty alpha of {alpha} "
    "times the centred kernel's mean diagonal",
    "regression": "least squares for each task",
    "lasso": "a Lasso for each task, with gamma {gamma}",
    "ridge": "ridge regression for each task, with alpha {alpha}",
    "con_regression": "least squares on the subjects of all tasks",
    "con_lasso": "one Lasso on the subjects of all tasks, with gamma {gamma}",
    "con_ridge": "one ridge regression on the subjects of all tasks, with alpha {alpha}",
    "mix_lasso": "one Lasso with the task as a feature, with gamma {gamma}",
    "mkl": "the multi-task Lasso (L2,1 penalty), with gamma {gamma}",
}
