"""3x3 convolutions by Winograd's minimal filtering, which takes up to four times fewer multiplications."""
