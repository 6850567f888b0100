"""What all kinds of job share: the job folder, and one life cycle from planning to publishing."""
