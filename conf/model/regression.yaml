name: regression
standardize: false
