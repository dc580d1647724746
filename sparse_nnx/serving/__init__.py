"""Operations on all of a table's rows: scoring them, finding the best, and converting them."""
