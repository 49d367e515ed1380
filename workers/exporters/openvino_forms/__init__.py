"""Models in the forms that OpenVINO's CPU plugin computes right."""
