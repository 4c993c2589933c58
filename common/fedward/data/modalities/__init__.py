"""From one modality's table to frozen features. Each kind is a `Reader`; nothing here is trained."""
