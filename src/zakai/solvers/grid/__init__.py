"""The optimal filter on a grid."""
