name: con_regression
standardize: false
