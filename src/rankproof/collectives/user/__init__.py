"""A collective that the user wrote, in the place of one of the library's."""
