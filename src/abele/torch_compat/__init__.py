"""Every use of a private torch API, behind functions named for their purpose."""
