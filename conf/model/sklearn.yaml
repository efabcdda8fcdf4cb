name: sklearn
estimator: ???  # a class such as SVR, or a list of them for a pipeline
parameters: null  # its keyword arguments, as in 'model.parameters={kernel:linear}'
