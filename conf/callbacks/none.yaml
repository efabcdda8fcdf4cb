# Combine several as a list: callbacks=[early_stopping,device_stats].
{}
