template: |
  Cross-validate a model on connectomes, and train its final version.

    neuromtl-train                                   a simulated cohort; needs no files
    neuromtl-train experiment=best data_root=DIR     an experiment below, or experiment=FILE.yaml
    neuromtl-train data=table data.table=participants.tsv 'data.files=series/*.tsv' data.target=Age
    neuromtl-train -m model=ridge,lasso              a sweep

  In a checkout, python train.py is the same command.

  Experiments (experiment=NAME)
  ${described:experiment}

  Ready sweeps (sweep=NAME)
  ${described:sweep}

  Main keys
    data=             ${options:data}
    features=         ${options:features}
    model=            ${options:model}
    model.network=    with model=torch, your nn.Module, as my_file.py:MyNetwork
    cv=               ${options:cv}; then cv.folds=10 cv.repeats=1
    logger=           ${options:logger}; losses, progress and scores as they come
    callbacks=        ${options:callbacks}; or several, as 'callbacks=[A,B]'
    out=DIR           the run directory; the same command resumes a stopped run
    data_root=DIR     where the public cohorts are
    dry_run=true      read and check the cohort, then stop
    debug=true        also train two minibatches of one fold, and print shapes and the loss
    seed=0            decides the folds and the networks' starts
    permutations=0    shuffles of the labels, for p-values
    trainer.*         max_epochs, precision, accelerator
    hydra/launcher=   with -m: ${options:hydra/launcher}

  Each of these groups also takes the options of installed plug-ins, by name.

  Add --cfg job to a command to see all its keys and their values, or --hydra-help for Hydra's flags.
