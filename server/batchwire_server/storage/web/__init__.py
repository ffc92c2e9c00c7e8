"""Web servers (`plain`) and the Hugging Face Hub (`hub`). Both make their requests through `client`."""
