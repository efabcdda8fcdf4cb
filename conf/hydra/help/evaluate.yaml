template: |
  Apply a run's model to a cohort, or compare runs.

    neuromtl-evaluate run=RUN data=table data.table=new.tsv 'data.files=new/*.tsv' out=NEW
    neuromtl-evaluate 'compare=[RUN_A,RUN_B]' out=DIR

  In a checkout, python evaluate.py is the same command.

  Main keys
    run=DIR              the run whose model to apply
    network=FILE.py:NAME the class of a run of model=torch
    data=                ${options:data}; by default the run's own
    align=position       accept another atlas, by where the regions lie
    subgroups=[sex,age]  also score these groups apart
    experiment=FILE.yaml these keys, from a file
    report=false         skip report.html
    compare=[A,B]        runs that were trained on the same folds, or another tool's predictions as a TSV
    metric=              what to compare; by default auroc or pearson_r
    against_first=true   test the first run against each other one, and not every pair
    out=DIR              where to write

  Add --cfg job to a command to see all its keys and their values, or --hydra-help for Hydra's flags.
