"""Process groups, their transport and hosts, and agreement between ranks. It knows no codec."""
