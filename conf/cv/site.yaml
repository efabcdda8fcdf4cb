# Leave one site out.
name: site
inner_folds: 5
