# @package _global_
# Autism, age, sex and IQ on ABIDE: a run for transfer to a small cohort, with pretrained=RUN.
defaults:
  - override /data: abide_targets
  - override /features: log_views
  - override /model: centralized_ridge
  - override /cv: kfold

data:
  auxiliary: [VIQ, PIQ, SRS_RAW_TOTAL, SCQ_TOTAL, VINELAND_ABC_STANDARD, ADOS_TOTAL, ADI_R_SOCIAL_TOTAL_A]
