"""What is predicted: its loss, its scores and the columns of a prediction."""
