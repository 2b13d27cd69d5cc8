"""What the SDK's APIs share: tables of options and their fates, enumerations, and the names of tensors."""
